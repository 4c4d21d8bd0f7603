"""The user's images, audio and video, as each side reads them."""

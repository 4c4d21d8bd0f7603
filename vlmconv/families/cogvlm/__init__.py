"""The first CogVLM. CogVLM2 has the same architecture name, but a projector that llama.cpp lacks."""

from vlmconv.core.declaration import Model
from vlmconv.families.shared.differences import PLAIN_LETTERBOXING

COGVLM = Model("CogVLM", ["CogVLMForCausalLM"], examples=["THUDM/cogvlm-chat-hf"], differences=[PLAIN_LETTERBOXING])

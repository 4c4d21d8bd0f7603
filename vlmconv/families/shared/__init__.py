"""What several families have in common. Converters use `towers`, references use `references`, and never both."""

"""The networks, their model file, and the conversion of their logits to scored candidates."""

"""LoRA adapters as PEFT saves them: served side by side, or merged at load."""

"""What only SGLang needs: where it keeps each weight, and our plugin for it."""

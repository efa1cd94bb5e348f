"""The block pools of models with sliding windows or with recurrent state."""

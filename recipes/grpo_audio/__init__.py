"""What only train_grpo_audio.py needs: audio rows, rewards, rollouts, perturbation, the model and evaluation."""

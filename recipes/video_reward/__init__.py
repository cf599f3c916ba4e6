"""What only train_video_reward.py needs: pair files, frames, prompts, the model, and the scoring tools."""

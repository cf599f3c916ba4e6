"""Vision-language fine-tuning: the parts behind train_ming_fsdp.py."""

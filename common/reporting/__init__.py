"""What a job tells its user: metrics, speed, profiles, and the reports of --check and --dry-run."""

from common.reporting.summaries import describe_training

__all__ = ["describe_training"]

"""What a job tells its user: metrics, speed, profiles, and the reports of --check and --dry-run."""

from common.reporting.metrics import read_metrics

__all__ = ["read_metrics"]

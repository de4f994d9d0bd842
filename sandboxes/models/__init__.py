from sandboxes.models.teams import ApiKey, Team

__all__ = ["ApiKey", "Team"]

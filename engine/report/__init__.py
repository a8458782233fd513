"""`report.html`, and `report.json`, which `compare` reads."""

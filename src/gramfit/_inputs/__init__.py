"""The door: whatever users hold becomes checked arrays here."""

"""What an exported file holds. These modules are joined into it, so they import only each other, torch and Python."""

"""What an exported file holds. These modules are joined into it with the matcher's, so they import
only those, torch and Python, and no two define one name.
"""

"""From a captured graph to a schedule. Every decision about fusion and memory is taken here."""

"""How Lightning runs a step. Every use of its private names is here."""

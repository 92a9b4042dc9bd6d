"""An agent's conversation: each call fitted to the money and the context window that are left."""

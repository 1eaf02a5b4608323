"""Everything that mkcf writes, and reads back."""

"""Plan in, better plan out."""

"""What we need of torch beyond its public interface, each behind a plain name."""

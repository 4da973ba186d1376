"""What an experiment keeps on disk: its journal, checkpoints and result files."""

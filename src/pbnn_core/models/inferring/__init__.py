"""Finding from the data what the maker of a model left unsaid."""

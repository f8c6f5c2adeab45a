"""What only the book needs: recordings, claims, cards and explorers."""

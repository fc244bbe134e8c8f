"""Making datasets: build, collect, card, verify, publish and export."""

"""Black-box attacks that find the viewpoints from which an object is misclassified."""

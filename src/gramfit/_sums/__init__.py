"""What one pass over the rows makes: a scaling, moments, residuals or a triangular factor."""

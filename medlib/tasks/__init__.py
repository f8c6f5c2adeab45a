"""The methods × tasks experiment: its plan, scores, figures and diagnosis."""

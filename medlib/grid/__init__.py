"""The class × domain experiment: its plan, scores, figures and answer."""

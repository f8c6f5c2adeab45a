"""What both experiments stand on: parameters, and a study that trains and writes."""

"""What `score --state` carries from one run to the next, so that many runs give what one would."""

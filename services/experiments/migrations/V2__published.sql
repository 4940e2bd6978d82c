-- Where its model was last published.
ALTER TABLE experiments ADD published json;

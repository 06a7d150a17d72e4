"""The Ray actors, their groups, and the train and inference workers inside them."""

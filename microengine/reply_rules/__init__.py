"""The sampling options that follow a reply's text: repeats, loops and the thinking budget."""

"""What holds GPU memory at one moment. The roots are handed in: nothing here knows of IPython."""

"""What a program does with a model's outputs, and so how to judge them. Each kind of task has a file of its own."""

"""Opens labelled data as people keep it, and works out the task from its labels. `finetune` and `eval` share this."""

"""The loop: plan, launch, record, decide."""

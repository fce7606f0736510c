"""The maths of training, and the trainer's bookkeeping. Nothing here knows of Kafka."""

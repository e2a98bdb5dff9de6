"""How Keras numbers a model's variables and its optimizer's, and configures its layers."""

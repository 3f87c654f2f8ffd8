"""Dynamo, AOTAutograd and Inductor."""

"""A second listener, in front of the model server, where Hindsight's background calls give way to people's."""

"""The gRPC interface. `make proto` regenerates the modules here from inference.proto."""

"""Asking an agent about recorded steps: its search, its trees and its true values."""

"""Tables, parameter trees and domains, to flat arrays and back."""

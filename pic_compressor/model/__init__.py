"""All that travels to the Hub. As remote code it must stay flat, and import nothing from above."""

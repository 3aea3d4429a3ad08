"""What every stage shares: findings, rules, options and errors."""

"""What the command line can do, with one public function for each mode."""

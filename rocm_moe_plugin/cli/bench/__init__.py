"""`rocm-moe bench`: the real engine with the plugin off and on."""

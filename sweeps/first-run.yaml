# Starts each kind of program once, and gathers what a bug report needs. It tunes nothing.
kind: first-run

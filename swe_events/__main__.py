from swe_events.cli import main

main()

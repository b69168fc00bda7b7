from xqa._cli import main

raise SystemExit(main())

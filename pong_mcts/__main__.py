from pong_mcts.cli.main import main

main()

"""A household's conversations over two models with room for one, beside the peers."""

from statistics import median

from homes import Home, begin, follow_up
from peers import Floor, Llamad, Ollama, Router
from timing import row

everyone = ours, *_ = [Home(peer) for peer in (Llamad(), Router(), Ollama(), Floor())]
begin(everyone)
count = follow_up(everyone, rounds=2)
row("A household: the wait for a follow-up", *(f"{median(home.waits):.2f} s" for home in everyone))
row(f"All {count} follow-ups, with their titles", *(f"{home.seconds:.0f} s" for home in everyone))
print(f"\nThe most tokens that llamad read for a follow-up: {max(ours.read)}.")
for home in everyone:
    home.peer.close()

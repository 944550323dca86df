"""Stands in for a model. It has one reply for each prompt, and some of them have a model's faults."""

import sys

REPLIES = {
    "in capital letters": "THE SHOP OPENS AT NINE.",
    "exactly three words": "Cold, wet, grey.",
    "as a JSON object": '{"city": "Lisbon", "country": "Portugal"}',
    "without the letter e": "A big orb of hot gas.",
    "one more": "Saturn.",
    "two bullet points": "- Drink water.\n- Take a short walk.",
    "end with a question": "Rivers carry rain to the sea. Have you seen one begin? /no_think",
    "Greet a visitor": "欢迎光临，很高兴见到你。",
    "Count the sheep": "One more sheep jumps over the fence. " * 5000,
}

prompt = sys.stdin.buffer.read().decode()
reply = next((reply for cue, reply in REPLIES.items() if cue in prompt), "I do not know.")
sys.stdout.buffer.write(reply.encode())
